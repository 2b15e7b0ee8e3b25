-- The query-only lens: kappa by layer before any answer is forced, without neutral queries.
SELECT experiment, layer, depth, mean AS kappa, low, high, n, p_fdr
FROM curves
LEFT JOIN (FROM tests WHERE comparison = 'query_vs_half') USING (experiment, readout, measure, layer)
WHERE measure = 'kappa' AND run = 'query' AND readout = 'answer' AND subset = 'labelled'
ORDER BY experiment, layer
