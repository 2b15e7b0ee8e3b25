-- Each pair of domains against the other pairs, by the last layer's transfer between the two.
SELECT * EXCLUDE (subset)
FROM corridors
WHERE subset = 'labelled'
ORDER BY experiment, readout, gap DESC
