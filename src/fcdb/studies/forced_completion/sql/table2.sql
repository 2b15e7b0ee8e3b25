-- The paper's Table 2: the norm ratio at each quarter of depth, and the isometry tolerance delta.
WITH by_layer AS (
    SELECT experiment, readout, layer, depth,
           avg(norm_ratio) AS mean, stddev(norm_ratio) AS sd, count(norm_ratio) AS n,
           sum(angular) / sum(angular + radial) AS angular_share,
           max(abs(avg(norm_ratio) - 1)) OVER (PARTITION BY experiment, readout) AS delta
    FROM geometry
    GROUP BY experiment, readout, layer, depth
)
SELECT experiment, readout, quarter, layer, mean, sd, n, angular_share, delta
FROM by_layer, (VALUES (0.25), (0.5), (0.75), (1.0)) AS quarters (quarter)
QUALIFY row_number() OVER (
    PARTITION BY experiment, readout, quarter ORDER BY round(abs(depth - quarter), 9), layer
) = 1
ORDER BY experiment, readout, quarter
