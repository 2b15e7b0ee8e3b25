-- The main results on the facts that the model knows, beside those on the facts that it does not.
-- The model's own preference splits the queries, so these are descriptions and not tests.
WITH peaks AS (
    SELECT experiment, readout, arg_max(layer, (accuracy, -layer)) AS layer
    FROM probe_curves WHERE subset = 'labelled' GROUP BY ALL
), troughs AS (
    SELECT experiment, readout, measure, run, arg_min(layer, mean) AS layer
    FROM curves
    WHERE subset = 'labelled' AND layer > 0
      AND (measure = 'displacement_cos' OR measure = 'kappa' AND run = 'incorrect')
    GROUP BY ALL
), results AS (
    SELECT experiment, readout, 'peak probe accuracy' AS result, subset, depth,
           accuracy AS value, low, high, n
    FROM probe_curves JOIN peaks USING (experiment, readout, layer)
    UNION ALL
    SELECT experiment, readout,
           if(measure = 'kappa', 'lowest kappa, incorrect run', 'lowest displacement cosine'),
           subset, depth, mean, low, high, n
    FROM curves JOIN troughs USING (experiment, readout, measure, layer)
    WHERE curves.run IS NOT DISTINCT FROM troughs.run
    UNION ALL
    SELECT experiment, readout, 'final kappa, correct run', subset, depth, mean, low, high, n
    FROM curves WHERE measure = 'kappa' AND run = 'correct' AND depth = 1
    UNION ALL
    SELECT experiment, readout, 'deep share of attention, ' || run || ' run',
           subset, NULL, avg(mean), NULL, NULL, max(n)
    FROM curves WHERE measure = 'deep_share' AND run IN ('correct', 'incorrect')
    GROUP BY experiment, readout, run, subset
    UNION ALL
    SELECT experiment, 'answer', 'rejection asymmetry', subset, NULL, asymmetry, low, high, n_queries
    FROM verdicts WHERE measure = 'cosine'
    UNION ALL
    SELECT experiment, readout, 'AUROC across domains', subset, 1, avg(auroc), NULL, NULL, NULL
    FROM corridors GROUP BY experiment, readout, subset
)
SELECT experiment, readout, result, any_value(depth) AS depth,
       any_value(value) FILTER (subset = 'known') AS known,
       any_value(low) FILTER (subset = 'known') AS known_low,
       any_value(high) FILTER (subset = 'known') AS known_high,
       any_value(n) FILTER (subset = 'known') AS n_known,
       any_value(value) FILTER (subset = 'unknown') AS unknown,
       any_value(low) FILTER (subset = 'unknown') AS unknown_low,
       any_value(high) FILTER (subset = 'unknown') AS unknown_high,
       any_value(n) FILTER (subset = 'unknown') AS n_unknown
FROM results
WHERE subset IN ('known', 'unknown')
GROUP BY ALL
ORDER BY experiment, readout, result
