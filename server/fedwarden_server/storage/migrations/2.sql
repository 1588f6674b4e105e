-- Format 2 records how each round was aggregated, so that a retraction can replay it.
ALTER TABLE rounds ADD rule TEXT;
ALTER TABLE rounds ADD tolerate REAL;
ALTER TABLE rounds ADD rule_options JSON TEXT;
ALTER TABLE rounds ADD server_optimizer TEXT;
ALTER TABLE rounds ADD server_optimizer_options JSON TEXT;
ALTER TABLE rounds ADD optimizer_state TEXT;
ALTER TABLE rounds ADD checkpoint TEXT;
ALTER TABLE rounds ADD checkpoint_optimizer_state TEXT;
ALTER TABLE rounds ADD holds_retracted_updates INT;
ALTER TABLE rounds ADD momentum REAL;
ALTER TABLE rounds ADD output_bias JSON TEXT;
ALTER TABLE answers ADD fitted_weight REAL;
ALTER TABLE answers ADD weight REAL;
ALTER TABLE answers ADD clip_scale REAL;

-- Format 1 subtracted a retracted update from a later model. The models between the two still
-- contain it, so no replay may start from them.
UPDATE rounds SET checkpoint = vetted WHERE restored_from IS NOT NULL OR number NOT IN (
    SELECT affected.number FROM answers
    JOIN rounds affected ON affected.number >= answers.round AND affected.number < retracted_in
    WHERE cleared AND retracted_in IN (SELECT number FROM rounds WHERE vetted IS NOT NULL)
);
UPDATE rounds SET holds_retracted_updates = vetted IS NOT NULL AND checkpoint IS NULL;

-- All validation metrics by name. `quote` keeps every digit, and `json_patch` drops the nulls.
ALTER TABLE rounds ADD metrics JSON TEXT;
UPDATE rounds SET metrics = json_patch('{}', json_object(
    'accuracy', json(iif(accuracy IS NULL, NULL, quote(accuracy))),
    'loss', json(iif(abs(loss) < 1e308, quote(loss), NULL))
));
CREATE INDEX rounds_by_rollback ON rounds (number) WHERE restored_from IS NOT NULL;
CREATE INDEX answers_retracted ON answers (client, round) WHERE retracted_in IS NOT NULL;

-- Format 1 stored a score of 0, without signals, for each update that warden did not analyse.
DELETE FROM findings WHERE detector = 'warden' AND json_extract(details, '$.signals') = '{}';

DELETE FROM notes WHERE key = 'declining';

-- The metrics that clients report: of their training, and of verified models on their own data.
ALTER TABLE answers ADD metrics JSON TEXT;
CREATE TABLE site_evaluations (
    round INT, client TEXT, samples INT, metrics JSON TEXT,
    PRIMARY KEY (round, client)
);
CREATE INDEX site_evaluations_by_client ON site_evaluations (client, round);
