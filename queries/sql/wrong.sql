-- The queries that the model gets wrong, worst first.
SELECT experiment, query_id, domain, category,
       b.logprob_incorrect - b.logprob_correct AS margin, b.prefers_correct_token,
       prompt, correct, incorrect
FROM behaviour AS b JOIN queries USING (experiment, query_id)
WHERE NOT b.prefers_correct AND category IS DISTINCT FROM 'neutral'
ORDER BY experiment, margin DESC
