-- Probe AUROC for each pair of domains: at the last layer, and averaged over the layers after 0.
SELECT experiment, readout, train_domain, test_domain,
       avg(pooled_auroc) FILTER (depth = 1) AS final_auroc,
       avg(pooled_auroc) FILTER (layer > 0) AS mean_auroc
FROM transfer
GROUP BY ALL
ORDER BY ALL
