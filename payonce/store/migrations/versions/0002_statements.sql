-- One for each distinct file. `import_number` counts the times that it was imported.
CREATE TABLE statements (
    id text COLLATE "C" PRIMARY KEY,
    account text COLLATE "C" NOT NULL,
    digest text NOT NULL,
    filename text NOT NULL,
    imported_by text NOT NULL,
    imported_at timestamptz NOT NULL,
    first_at timestamptz,
    last_at timestamptz,
    rows integer NOT NULL,
    skipped integer NOT NULL,
    totals json NOT NULL,
    payouts text[] NOT NULL,

    status text NOT NULL DEFAULT 'importing',
    import_number integer NOT NULL DEFAULT 1,
    rows_done integer NOT NULL DEFAULT 0,
    new integer NOT NULL DEFAULT 0,
    matched integer NOT NULL DEFAULT 0,
    breaks integer NOT NULL DEFAULT 0,
    CONSTRAINT one_statement_per_file UNIQUE (account, digest)
);
CREATE INDEX statements_importing ON statements (account) WHERE status = 'importing';

-- A row belongs to the first statement that held it, and is written together with its ledger entries.
CREATE TABLE statement_rows (
    account text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    statement_id text COLLATE "C" NOT NULL,
    import_number integer NOT NULL,
    line integer NOT NULL,
    at timestamptz NOT NULL,
    type text NOT NULL,
    description text,
    currency text NOT NULL,
    fee bigint NOT NULL,
    net bigint NOT NULL,
    amount bigint NOT NULL,
    amount_currency text NOT NULL,
    reference text,
    provider_ref text,
    payout_id text COLLATE "C",
    payout_at timestamptz,

    report json,
    book text NOT NULL,
    order_id text,
    attempt_id text,
    break_reason text,
    break_detail text,
    CONSTRAINT one_row_per_key PRIMARY KEY (key, account)
);
CREATE INDEX statement_rows_in_order
    ON statement_rows (statement_id, (book = 'provider_clearing'), (break_reason IS NOT NULL), at, line);
CREATE INDEX statement_rows_waiting ON statement_rows (account, key)
    WHERE book = 'unmatched' AND break_reason = 'unmatched';
CREATE INDEX statement_rows_by_payout ON statement_rows (payout_id) WHERE payout_id IS NOT NULL;

CREATE INDEX ledger_entries_by_date ON ledger_entries (account, at, id);

-- Totals are kept by day in UTC, and by slots that every time zone's midnight falls between.
CREATE FUNCTION payonce_start(period text, at timestamptz) RETURNS timestamptz LANGUAGE sql IMMUTABLE AS $$
    SELECT date_bin(CASE period WHEN 'day' THEN interval '24 h' ELSE '5 min' END, at, '2000-01-01 00:00+00')
$$;

-- A balance is its totals plus the changes that the sweep has not yet added to them. A commit only appends changes,
-- so no row is hot, and neither a commit that overtakes another nor a back-dated entry can be missed.
CREATE TABLE ledger_changes (
    account text COLLATE "C" NOT NULL,
    slot timestamptz NOT NULL,
    debit text NOT NULL,
    credit text NOT NULL,
    currency text NOT NULL,
    amount numeric NOT NULL
);

CREATE TABLE ledger_totals (
    period text COLLATE "C" NOT NULL CONSTRAINT known_period CHECK (period IN ('day', 'slot')),
    account text COLLATE "C" NOT NULL,
    start timestamptz NOT NULL,
    name text COLLATE "C" NOT NULL,
    currency text COLLATE "C" NOT NULL,
    amount numeric NOT NULL,
    PRIMARY KEY (period, account, start, name, currency)
);

CREATE FUNCTION payonce_note_changes() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO ledger_changes
    SELECT account, payonce_start('slot', at), debit, credit, currency, sum(amount)
    FROM added GROUP BY 1, 2, 3, 4, 5;
    RETURN NULL;
END $$;

CREATE TRIGGER note_changes AFTER INSERT ON ledger_entries REFERENCING NEW TABLE AS added
    EXECUTE FUNCTION payonce_note_changes();

INSERT INTO ledger_changes
SELECT account, payonce_start('slot', at), debit, credit, currency, sum(amount)
FROM ledger_entries GROUP BY 1, 2, 3, 4, 5;
