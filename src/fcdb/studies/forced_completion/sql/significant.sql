-- Each family of tests, with the layers that are significant after correction.
SELECT experiment, readout, measure, comparison, test, count(p) AS n_tested,
       min(p_fdr) AS best_p_fdr, list(layer ORDER BY layer) FILTER (p_fdr < 0.05) AS layers
FROM tests
GROUP BY ALL
ORDER BY ALL
