-- Each patching sweep's strongest site, by its recovery of logit_diff, or else by its effect on it.
-- The patch goes from right into wrong. A position covers the prompts of the commonest length.
SELECT experiment, sweep, variant, readout, layer, head, position, recovery, low, high,
       effect, effect_low, effect_high, probe_change, n, count(*) OVER one_sweep AS n_sites
FROM patch_curves
WHERE metric = 'logit_diff' AND subset = 'all' AND NOT reverse AND sweep NOT LIKE 'checked%'
WINDOW one_sweep AS (PARTITION BY experiment, sweep, variant, readout)
QUALIFY row_number() OVER (
    one_sweep ORDER BY abs(recovery) DESC NULLS LAST, abs(effect) DESC, layer, head, position
) = 1
ORDER BY experiment, sweep, variant, readout
