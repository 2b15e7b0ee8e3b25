-- The paper's Table 6: recovery under patching, by third of depth and by category.
-- recovery is a ratio of means, with its interval. ratio_mean and ratio_sd are the paper's figures.
SELECT experiment, sweep, variant, readout, reverse, metric, band, subset AS category,
       recovery, low, high, ratio_mean, ratio_sd, n
FROM patch_bands
WHERE subset <> 'labelled' AND (band = 'all' OR subset = 'all')
ORDER BY experiment, sweep, variant, readout, reverse, metric, subset,
         list_position(['early', 'mid', 'late', 'all'], band)
