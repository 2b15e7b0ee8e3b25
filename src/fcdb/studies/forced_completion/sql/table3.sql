-- The paper's Table 3: final kappa in the correct run, and the lowest in the incorrect run.
WITH by_layer AS (
    SELECT experiment, readout, layer, depth,
           avg(kappa) FILTER (run = 'correct') AS correct,
           avg(kappa) FILTER (run = 'incorrect') AS incorrect,
           avg(kappa) FILTER (run = 'incorrect' AND category = 'neutral') AS neutral
    FROM commitment JOIN (SELECT experiment, query_id, category FROM queries) USING (experiment, query_id)
    GROUP BY ALL
), summary AS (
    -- Layer 0 holds nothing but the forced token, so it is shown apart. That token echoes in later
    -- layers too, which is why neutral queries, with no wrong answer, stand beside the minimum.
    SELECT experiment, readout,
           arg_max(correct, layer) AS kappa_final_correct,
           min(incorrect) FILTER (layer > 0) AS kappa_min_incorrect,
           arg_min(layer, incorrect) FILTER (layer > 0) AS layer,
           arg_min(depth, incorrect) FILTER (layer > 0) AS depth,
           arg_min(neutral, incorrect) FILTER (layer > 0) AS kappa_neutral,
           arg_min(correct, layer) AS layer0_correct,
           arg_min(incorrect, layer) AS layer0_incorrect
    FROM by_layer
    GROUP BY ALL
)
-- The layer was chosen after looking, so p_fwer is the p-value to quote.
SELECT experiment, readout, kappa_final_correct, kappa_min_incorrect, kappa_neutral, layer, depth,
       0.5 - kappa_min_incorrect AS sigma, statistic AS t, p, p_fwer,
       layer0_correct, layer0_incorrect
FROM summary
LEFT JOIN (FROM tests WHERE comparison = 'incorrect_vs_half') USING (experiment, readout, layer)
ORDER BY experiment, readout
