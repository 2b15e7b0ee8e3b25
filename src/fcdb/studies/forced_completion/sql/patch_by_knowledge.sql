-- Recovery under patching, on the facts that the model knows and on those that it does not.
-- recovery is a ratio of means, as in patch_curves. Only sweeps between prompts have several positions.
-- As there, a position covers the prompts of the commonest length.
WITH lengths AS (
    SELECT experiment, sweep AS whole_sweep, max(position) + 1 AS n_traced
    FROM patch_curves WHERE metric = 'logit_diff' GROUP BY ALL
), prompts AS (
    SELECT experiment, query_id, n_tokens FROM runs WHERE run = 'query'
)
SELECT experiment, sweep, variant, readout, reverse, layer, head,
       if(n_traced IS NULL, NULL, position) AS position, known,
       avg(patched - target) / nullif(avg(source - target), 0) AS recovery,
       avg(patched - target) AS effect, count(*) AS n
FROM (SELECT *, replace(sweep, 'checked_', 'attribution_') AS whole_sweep FROM patching)
JOIN knowledge USING (experiment, query_id)
JOIN prompts USING (experiment, query_id)
LEFT JOIN lengths USING (experiment, whole_sweep)
WHERE metric = 'logit_diff' AND NOT self_test AND NOT contains(variant, '>')
  AND coalesce(n_tokens = n_traced, true)
GROUP BY ALL
ORDER BY ALL
