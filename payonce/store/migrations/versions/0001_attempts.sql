-- The one clock that deadlines are set and checked by.
CREATE FUNCTION payonce_now() RETURNS timestamptz LANGUAGE sql VOLATILE AS 'SELECT clock_timestamp()';

CREATE FUNCTION payonce_append_only() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION '% is append-only', TG_TABLE_NAME;
END $$;

CREATE TABLE accounts (
    name text PRIMARY KEY,
    paused boolean NOT NULL DEFAULT false,
    sends_open_until timestamptz,
    lookups_open_until timestamptz
);

CREATE TABLE last_sweep AS SELECT payonce_now() AS at;

CREATE TABLE orders (
    id text COLLATE "C" PRIMARY KEY,
    caller text NOT NULL,
    cancelled_at timestamptz,
    version integer NOT NULL
) WITH (fillfactor = 80);

CREATE TABLE attempts (
    id text COLLATE "C" PRIMARY KEY,
    kind text NOT NULL,
    order_id text COLLATE "C" NOT NULL REFERENCES orders,
    payment_id text COLLATE "C" REFERENCES attempts,
    caller text NOT NULL,
    account text COLLATE "C" NOT NULL,
    amount bigint NOT NULL,
    currency text NOT NULL,
    origin text NOT NULL,
    workflow_id text,
    customer text COLLATE "C",
    metadata json NOT NULL,
    created_at timestamptz NOT NULL,

    state text NOT NULL,
    reason text,
    facts text[] NOT NULL,
    holds boolean NOT NULL,
    escalated boolean NOT NULL,
    approvals json NOT NULL,

    request_number integer NOT NULL,
    sends integer NOT NULL,
    in_doubt boolean NOT NULL,
    resend_useless boolean NOT NULL,
    sending_until timestamptz,
    last_sent_at timestamptz,
    checks integer NOT NULL,
    last_lookup text,
    next_check_at timestamptz,
    deadline timestamptz,

    provider_ref text COLLATE "C",
    charge_ref text COLLATE "C",
    next_action json,
    decline_code text,
    advice text,
    saved_payment_method text,
    last4 text COLLATE "C",
    capture_before timestamptz,
    confirmed_at timestamptz,
    amount_captured bigint,
    amount_refunded bigint,
    amount_disputed bigint NOT NULL,

    CONSTRAINT known_kind CHECK (kind = ANY ('{payment,authorization,capture,void,refund}')),
    CONSTRAINT known_state CHECK (state = ANY ('{intended,in_flight,pending,requires_action,unknown,confirmed,settled,'
        'rejected,not_applied,released,reversed}')),
    CONSTRAINT positive_amount CHECK (amount > 0),
    CONSTRAINT follows_a_payment CHECK ((payment_id IS NULL) = (kind = ANY ('{payment,authorization}'))),
    -- Only late truth may stand beside the holder of a place, and late truth is never sent.
    CONSTRAINT sendable_holds_its_place CHECK (holds OR kind = 'refund' OR state <> ALL ('{intended,in_flight,unknown}'))
);
CREATE UNIQUE INDEX one_payment_per_order ON attempts (order_id) WHERE holds AND payment_id IS NULL;
CREATE UNIQUE INDEX one_capture_or_void ON attempts (payment_id) WHERE holds AND payment_id IS NOT NULL;
-- A capture or void may go by its payment's id.
CREATE UNIQUE INDEX one_attempt_per_provider_ref
    ON attempts (provider_ref, account, (CASE WHEN kind IN ('capture', 'void') THEN id ELSE '' END))
    WHERE provider_ref IS NOT NULL;
CREATE INDEX attempts_by_order ON attempts (order_id);
CREATE INDEX attempts_by_charge ON attempts (charge_ref) WHERE charge_ref IS NOT NULL;
-- Open attempts, and holds that will expire.
CREATE INDEX attempts_watched ON attempts (id) WHERE next_check_at IS NOT NULL;

CREATE TABLE requests (
    order_id text NOT NULL,
    attempt_id text COLLATE "C" NOT NULL,
    number integer NOT NULL,
    url text NOT NULL,
    headers json NOT NULL,
    body text NOT NULL,
    idempotency_key text COLLATE "C" NOT NULL CONSTRAINT one_request_per_key UNIQUE,
    deadline timestamptz NOT NULL,
    PRIMARY KEY (attempt_id, number)
);

CREATE TABLE sends (
    order_id text NOT NULL,
    attempt_id text COLLATE "C" NOT NULL,
    request_number integer NOT NULL,
    number integer NOT NULL,
    started_at timestamptz NOT NULL,
    ended_at timestamptz,
    result text,
    PRIMARY KEY (attempt_id, request_number, number)
);

CREATE TABLE caller_keys (
    order_id text NOT NULL,
    caller text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    fingerprint text NOT NULL,
    attempt_id text NOT NULL,
    CONSTRAINT one_request_per_caller_key PRIMARY KEY (caller, key)
);

CREATE TABLE history (
    number bigint GENERATED ALWAYS AS IDENTITY,
    order_id text,
    subject text COLLATE "C" NOT NULL,
    at timestamptz NOT NULL,
    actor text NOT NULL,
    action text NOT NULL,
    text text NOT NULL,
    data json,
    PRIMARY KEY (subject, number)
);

CREATE TABLE ledger_entries (
    id text COLLATE "C" CONSTRAINT one_entry_per_movement PRIMARY KEY,
    order_id text,
    attempt_id text COLLATE "C",
    account text COLLATE "C" NOT NULL,
    at timestamptz NOT NULL,
    debit text NOT NULL,
    credit text NOT NULL,
    amount bigint NOT NULL,
    currency text NOT NULL,
    memo text NOT NULL,
    CONSTRAINT balanced CHECK (amount > 0 AND debit <> credit)
);

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON history EXECUTE FUNCTION payonce_append_only();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON requests EXECUTE FUNCTION payonce_append_only();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger_entries EXECUTE FUNCTION payonce_append_only();

-- The feed and the outbox. `number` follows insertion; `position` is given after the commit, by the feed's readers.
CREATE TABLE events (
    number bigint GENERATED ALWAYS AS IDENTITY,
    position bigint,
    id text COLLATE "C" PRIMARY KEY,
    order_id text NOT NULL,
    attempt_id text COLLATE "C" NOT NULL,
    caller text COLLATE "C" NOT NULL,
    type text NOT NULL,
    created_at timestamptz NOT NULL,
    data json NOT NULL,
    push_at timestamptz,
    push_tries integer NOT NULL DEFAULT 0,
    push_since timestamptz,
    pushed_at timestamptz
);
CREATE INDEX events_by_attempt ON events (attempt_id);
CREATE INDEX events_unplaced ON events (number) WHERE position IS NULL;
CREATE UNIQUE INDEX events_in_order ON events (position) WHERE position IS NOT NULL;
-- So that a quiet caller's feed does not read the others' events.
CREATE INDEX events_unplaced_by_caller ON events (caller, number) WHERE position IS NULL;
CREATE INDEX events_in_order_by_caller ON events (caller, position) WHERE position IS NOT NULL;
CREATE INDEX events_to_push ON events (push_at) WHERE push_at IS NOT NULL;

-- Commits can overtake each other, so a reader that followed `number` could skip one. Positions are given one
-- reader at a time, only to what is committed, and so always lie past every position that anyone has seen.
-- Positions start from the clock, in microseconds. After a restore a reader's cursor can be past every stored event,
-- and what is placed next must still lie past that cursor.
CREATE FUNCTION payonce_place_events(wanted_caller text, most integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    start bigint;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('payonce.events'));
    SELECT greatest(max(position), (extract(epoch FROM clock_timestamp()) * 1e6)::bigint) INTO start FROM events;
    UPDATE events SET position = placed.position
    FROM (
        SELECT id, start + row_number() OVER (ORDER BY number) AS position
        FROM (
            SELECT id, number FROM events
            WHERE position IS NULL AND (wanted_caller IS NULL OR caller = wanted_caller) ORDER BY number LIMIT most
        ) AS oldest
    ) AS placed
    WHERE events.id = placed.id;
END $$;

CREATE TABLE cases (
    id text COLLATE "C" PRIMARY KEY,
    order_id text,
    account text COLLATE "C" NOT NULL,
    attempt_id text COLLATE "C",
    reason text NOT NULL,
    detail text NOT NULL,
    opened_at timestamptz NOT NULL,
    closed_at timestamptz,
    closed_by text,
    note text,
    CONSTRAINT closed_with_a_note CHECK ((closed_at IS NULL) = (note IS NULL))
);
CREATE UNIQUE INDEX one_open_case ON cases (coalesce(attempt_id, ''), account, reason) WHERE closed_at IS NULL;
CREATE INDEX cases_open ON cases (id) WHERE closed_at IS NULL;
CREATE INDEX cases_by_attempt ON cases (attempt_id);

-- Verified webhooks, reduced to reports. `retry_at` is set until every report has found its attempt.
CREATE TABLE webhooks (
    account text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    type text NOT NULL,
    reports json NOT NULL,
    refs text[] COLLATE "C" NOT NULL,
    received_at timestamptz NOT NULL,
    retry_at timestamptz,
    unmatched boolean NOT NULL DEFAULT false,
    PRIMARY KEY (account, id)
);
CREATE INDEX webhooks_by_time ON webhooks (account, received_at);
CREATE INDEX webhooks_to_retry ON webhooks (retry_at) WHERE retry_at IS NOT NULL;
CREATE INDEX webhooks_unmatched ON webhooks USING gin (refs) WHERE unmatched;
CREATE INDEX webhooks_unmatched_by_account ON webhooks (account, received_at) WHERE unmatched;
