-- `id` is a MAC of the browser's token under the key that signed in, so a row gives away neither.
CREATE TABLE console_sessions (
    id text COLLATE "C" PRIMARY KEY,
    expires_at timestamptz NOT NULL
);

-- For search. Each holds only what `attempts_watched` does not, so a checkout writes to it once, with its outcome.
CREATE INDEX attempts_by_customer ON attempts (customer, id)
    INCLUDE (state, kind, account, currency) WHERE next_check_at IS NULL AND customer IS NOT NULL;
CREATE INDEX attempts_by_card ON attempts (last4, id) WHERE next_check_at IS NULL AND last4 IS NOT NULL;
-- "POSIX" sorts as "C" does. The primary key cannot serve a query that asks for it, so the planner is never tempted
-- to walk that key in search of a group that turns out to be rare.
CREATE INDEX attempts_by_group ON attempts (state, kind, account, currency, id COLLATE "POSIX")
    INCLUDE (created_at) WHERE next_check_at IS NULL;
CREATE INDEX attempts_by_amount ON attempts (amount, state, kind, account, currency, (last4 IS NULL), id COLLATE "POSIX")
    INCLUDE (created_at, last4) WHERE next_check_at IS NULL;

CREATE INDEX cases_closed_by_reason ON cases (reason, id) WHERE closed_at IS NOT NULL;
