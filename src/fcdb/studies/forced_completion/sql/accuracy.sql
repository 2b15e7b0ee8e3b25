-- How often the model prefers the correct answer, and its first token, by domain and category.
SELECT experiment, domain, category, count(*) AS n,
       avg(behaviour.prefers_correct::INT) AS share_right,
       avg(behaviour.prefers_correct_token::INT) AS share_right_token
FROM behaviour JOIN queries USING (experiment, query_id)
GROUP BY ALL
ORDER BY ALL
