-- The layers or heads where patching recovers differently each way, after correction.
SELECT experiment, sweep, variant, readout, layer, head, forward, backward, difference, low, high,
       p_fdr, n
FROM patch_tests
WHERE p_fdr < 0.05
ORDER BY experiment, sweep, variant, readout, layer, head
