-- The paper's Table 5: the deep keywords' share of attention, in the correct and incorrect runs.
WITH shares AS (
    SELECT experiment, readout,
           avg(deep_share) FILTER (run = 'correct') AS share_correct,
           avg(deep_share) FILTER (run = 'incorrect') AS share_incorrect,
           count(DISTINCT query_id) FILTER (deep_share IS NOT NULL) AS n_queries
    FROM attention
    GROUP BY ALL
), significance AS (
    -- The paper's r is superiority, for which 0.5 means no difference.
    SELECT experiment, readout,
           count(p) FILTER (test = 'mann_whitney') AS n_blocks,
           count(*) FILTER (test = 'mann_whitney' AND p_fdr < 0.05) AS significant,
           arg_max(superiority, abs(rank_biserial)) FILTER (test = 'mann_whitney') AS peak_superiority,
           2 * peak_superiority - 1 AS peak_rank_biserial,
           min(p_fdr) FILTER (test = 'mann_whitney') AS best_p_fdr,
           count(*) FILTER (test = 'wilcoxon' AND p_fdr < 0.05) AS significant_paired,
           min(p_fdr) FILTER (test = 'wilcoxon') AS best_p_fdr_paired
    FROM tests
    WHERE measure = 'deep_share' AND comparison = 'correct_vs_incorrect'
    GROUP BY ALL
)
FROM shares LEFT JOIN significance USING (experiment, readout)
ORDER BY experiment, readout
