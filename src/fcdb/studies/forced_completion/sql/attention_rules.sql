-- The deep keywords' share of attention by two rules: in the prompt only, and the paper's, anywhere.
WITH rules(measure, rule) AS (
    VALUES ('deep_share', 'prompt'), ('paper_deep_share', 'paper')
), shares AS (
    SELECT experiment, readout, measure,
           avg(mean) FILTER (run = 'correct') AS share_correct,
           avg(mean) FILTER (run = 'incorrect') AS share_incorrect,
           share_correct - share_incorrect AS gap,
           max(n) FILTER (run = 'correct') AS n_queries
    FROM curves
    WHERE subset = 'all'
    GROUP BY experiment, readout, measure
), significance AS (
    SELECT experiment, readout, measure, count(p) AS n_blocks,
           count(*) FILTER (p_fdr < 0.05) AS significant,
           arg_max(superiority, abs(rank_biserial)) AS peak_superiority
    FROM tests
    WHERE comparison = 'correct_vs_incorrect' AND test = 'mann_whitney'
    GROUP BY ALL
)
SELECT experiment, readout, rule, share_correct, share_incorrect, gap, n_queries, n_blocks,
       significant, peak_superiority
FROM shares JOIN rules USING (measure) LEFT JOIN significance USING (experiment, readout, measure)
ORDER BY experiment, readout, rule DESC
