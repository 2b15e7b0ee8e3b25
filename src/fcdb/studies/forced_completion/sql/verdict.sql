-- The random-token control: does the model reject the wrong answer, or conform to any token?
FROM verdicts
ORDER BY experiment, measure, subset
