-- The paper's Table 3: final kappa in the correct run, and the lowest in the incorrect run.
WITH by_layer AS (
    SELECT experiment, readout, layer, depth,
           avg(kappa) FILTER (run = 'correct') AS correct,
           avg(kappa) FILTER (run = 'incorrect') AS incorrect
    FROM commitment
    GROUP BY ALL
), summary AS (
    -- Layer 0 can only echo the forced token, so it is shown apart.
    SELECT experiment, readout,
           arg_max(correct, layer) AS kappa_final_correct,
           min(incorrect) FILTER (layer > 0) AS kappa_min_incorrect,
           arg_min(layer, incorrect) FILTER (layer > 0) AS layer,
           arg_min(depth, incorrect) FILTER (layer > 0) AS depth,
           arg_min(correct, layer) AS layer0_correct,
           arg_min(incorrect, layer) AS layer0_incorrect
    FROM by_layer
    GROUP BY ALL
)
-- The layer was chosen after looking, so p_fwer is the p-value to quote.
SELECT experiment, readout, kappa_final_correct, kappa_min_incorrect, layer, depth,
       0.5 - kappa_min_incorrect AS sigma, statistic AS t, p, p_fwer,
       layer0_correct, layer0_incorrect
FROM summary
LEFT JOIN (FROM tests WHERE comparison = 'incorrect_vs_half') USING (experiment, readout, layer)
ORDER BY experiment, readout
