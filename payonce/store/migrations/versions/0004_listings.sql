-- A statement changes the state of every attempt that it settles. PostgreSQL then rewrites all of the table's indexes,
-- unless none holds the state and the row's page has room for its new version. So the indexes that need the state are
-- on `listings`, and `attempts` keeps half of each page free.
DROP INDEX attempts_by_customer, attempts_by_group, attempts_by_amount;
ALTER TABLE attempts SET (fillfactor = 45);

-- For search: a copy of each attempt that `attempts_watched` does not hold. Only the triggers below write to it.
CREATE TABLE listings AS
SELECT id, state, kind, account, currency, amount, customer, last4, created_at FROM attempts WHERE next_check_at IS NULL;
ALTER TABLE listings ADD CONSTRAINT listings_by_group PRIMARY KEY (state, kind, account, currency, id) INCLUDE (created_at);
-- Every amount is positive. The condition keeps the planner from using this index for a query that names no amount.
CREATE INDEX listings_by_amount ON listings (amount, state, kind, account, currency, (last4 IS NULL), id)
    INCLUDE (created_at, last4) WHERE amount > 0;
CREATE INDEX listings_by_customer ON listings (customer, id)
    INCLUDE (state, kind, account, currency) WHERE customer IS NOT NULL;

-- Its plans are kept while the table grows. So it may not scan, and only the primary key can serve it.
CREATE FUNCTION payonce_relist() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    IF TG_OP <> 'INSERT' THEN
        DELETE FROM listings WHERE ctid = ANY (ARRAY(
            SELECT (
                SELECT ctid FROM listings l
                WHERE (l.state, l.kind, l.account, l.currency, l.id) = (a.state, a.kind, a.account, a.currency, a.id)
            ) FROM earlier a WHERE next_check_at IS NULL
        ));
    END IF;
    IF TG_OP <> 'DELETE' THEN
        INSERT INTO listings
        SELECT id, state, kind, account, currency, amount, customer, last4, created_at FROM later
        WHERE next_check_at IS NULL;
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER list AFTER INSERT ON attempts REFERENCING NEW TABLE AS later EXECUTE FUNCTION payonce_relist();
CREATE TRIGGER relist AFTER UPDATE ON attempts REFERENCING OLD TABLE AS earlier NEW TABLE AS later
    EXECUTE FUNCTION payonce_relist();
CREATE TRIGGER unlist AFTER DELETE ON attempts REFERENCING OLD TABLE AS earlier EXECUTE FUNCTION payonce_relist();

ANALYZE listings;
