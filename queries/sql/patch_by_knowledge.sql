-- Recovery under patching, on the facts that the model knows and on those that it does not.
-- recovery is a ratio of means, as in patch_curves. Only sweeps between prompts have several positions.
SELECT experiment, sweep, variant, readout, reverse, layer, head,
       if(sweep SIMILAR TO '(contrast|attribution|checked)_.*', position, NULL) AS position, known,
       avg(patched - target) / nullif(avg(source - target), 0) AS recovery,
       avg(patched - target) AS effect, count(*) AS n
FROM patching JOIN knowledge USING (experiment, query_id)
WHERE metric = 'logit_diff' AND NOT self_test
GROUP BY ALL
ORDER BY ALL
