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
), tested AS (
    -- The empty row lets results from before `baseline` existed be read. Their p-values
    -- were another classifier's, and are left out.
    SELECT experiment, readout, scheme, layer, p_fwer AS p, baseline, p_baseline
    FROM (FROM probe_null UNION ALL BY NAME SELECT NULL::DOUBLE AS baseline, NULL::DOUBLE AS p_baseline)
    WHERE baseline IS NOT NULL
), words AS (
    SELECT experiment, 'end' AS readout, scheme, avg(accuracy) AS bag_of_words
    FROM probe_baseline
    GROUP BY ALL
)
SELECT experiment, readout, scheme, headline, accuracy AS peak_accuracy, sd, layer, depth,
       final_accuracy, round(accuracy - final_accuracy, 9) AS decline, layer0_accuracy,
       neutral_accuracy, p, baseline, p_baseline, bag_of_words
FROM by_layer
LEFT JOIN tested USING (experiment, readout, scheme, layer)
LEFT JOIN words USING (experiment, readout, scheme)
QUALIFY row_number() OVER (PARTITION BY experiment, readout, scheme ORDER BY accuracy DESC, layer) = 1
ORDER BY experiment, readout, scheme
