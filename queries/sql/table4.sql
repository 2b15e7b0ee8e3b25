-- The paper's Table 4: peak and final probe accuracy, under each fold scheme, beside its baselines.
WITH by_layer AS (
    SELECT experiment, readout, scheme, headline, layer, depth,
           round(avg(accuracy), 12) AS accuracy, stddev(accuracy) AS sd,
           avg(neutral_accuracy) AS neutral_accuracy,
           arg_max(avg(accuracy), layer) OVER curve AS final_accuracy,
           arg_min(avg(accuracy), layer) OVER curve AS layer0_accuracy
    FROM probes
    GROUP BY experiment, readout, scheme, headline, layer, depth
    WINDOW curve AS (PARTITION BY experiment, readout, scheme)
), ridge AS (
    -- The null band belongs to the ridge classifier, and so does this test of its peak.
    SELECT experiment, readout, scheme, max(ridge_accuracy) AS ridge_peak, min(p_fwer) AS ridge_p
    FROM probe_null
    GROUP BY ALL
), words AS (
    SELECT experiment, 'end' AS readout, scheme, avg(accuracy) AS bag_of_words
    FROM probe_baseline
    GROUP BY ALL
)
SELECT experiment, readout, scheme, headline, accuracy AS peak_accuracy, sd, layer, depth,
       final_accuracy, round(accuracy - final_accuracy, 9) AS decline, layer0_accuracy,
       neutral_accuracy, ridge_peak, ridge_p, bag_of_words
FROM by_layer
LEFT JOIN ridge USING (experiment, readout, scheme)
LEFT JOIN words USING (experiment, readout, scheme)
QUALIFY row_number() OVER (PARTITION BY experiment, readout, scheme ORDER BY accuracy DESC, layer) = 1
ORDER BY experiment, readout, scheme
