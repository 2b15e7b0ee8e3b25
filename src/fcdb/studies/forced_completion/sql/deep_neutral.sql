-- Deep against neutral queries: the paper's test by layer, and the difference at equal answers.
FROM deep_neutral
ORDER BY experiment, readout, measure, run
