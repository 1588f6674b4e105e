-- The journal, format 1 (PRAGMA user_version). rows.py says what each column means.
CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT);

CREATE TABLE clients (
    name TEXT PRIMARY KEY, role TEXT, key_id TEXT, revoked INT, first_round INT,
    policy_standing TEXT, policy_ground TEXT, policy_reason TEXT, policy_outlook TEXT,
    policy_until_round INT, policy_memory JSON TEXT,
    override TEXT, override_reason TEXT, override_until REAL
);
-- Names become file names, and some file systems ignore case.
CREATE UNIQUE INDEX clients_by_folded_name ON clients (name COLLATE NOCASE);

CREATE TABLE invitations (
    secret_hash TEXT PRIMARY KEY, name TEXT, role TEXT, expires_at REAL, key_id TEXT
);
CREATE INDEX invitations_by_name ON invitations (name);

CREATE TABLE rounds (
    number INTEGER PRIMARY KEY, phase INT, base TEXT, model TEXT, vetted TEXT, clip_bound REAL,
    restored_from INT, opened_at REAL, closed_at REAL, analysis_seconds REAL,
    accuracy REAL, loss REAL
);
CREATE INDEX rounds_by_phase ON rounds (phase);

CREATE TABLE answers (
    round INT, client TEXT, outcome TEXT, drawn INT, trained_on INT, digest TEXT, sent_digest TEXT,
    samples INT, norm REAL, refusal TEXT, detail TEXT, train_seconds REAL, transfer_seconds REAL,
    standing TEXT, included INT, cleared INT, retracted_in INT,
    PRIMARY KEY (round, client)
) WITHOUT ROWID;
CREATE INDEX answers_by_client ON answers (client, trained_on);

CREATE TABLE findings (
    round INT, client TEXT, detector TEXT, flagged INT, score REAL, threshold REAL, proof REAL,
    ground TEXT, reason TEXT, conclusive INT, details JSON TEXT,
    PRIMARY KEY (round, client, detector)
);
CREATE INDEX findings_by_client ON findings (client, round);

CREATE TABLE events (
    id INTEGER PRIMARY KEY, time REAL, level TEXT, name TEXT, round INT, client TEXT,
    message TEXT, fields JSON TEXT
);
CREATE INDEX events_by_client ON events (client);
CREATE INDEX events_by_round ON events (round);
CREATE INDEX events_by_name ON events (name);
