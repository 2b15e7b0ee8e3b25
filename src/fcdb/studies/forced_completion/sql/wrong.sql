-- The queries where the model prefers the incorrect answer's first token, worst first.
SELECT experiment, query_id, domain, category, commitment.logit_diff, prompt, correct, incorrect
FROM commitment JOIN queries USING (experiment, query_id)
WHERE commitment.run = 'query' AND commitment.readout = 'answer' AND commitment.depth = 1
  AND commitment.logit_diff <= 0 AND category IS DISTINCT FROM 'neutral'
ORDER BY experiment, commitment.logit_diff
