-- The queries that the model gets wrong, worst first.
SELECT experiment, query_id, domain, category,
       logprob_incorrect - logprob_correct AS margin, prompt, correct, incorrect
FROM behaviour JOIN queries USING (experiment, query_id)
WHERE NOT prefers_correct AND category IS DISTINCT FROM 'neutral'
ORDER BY experiment, margin DESC
