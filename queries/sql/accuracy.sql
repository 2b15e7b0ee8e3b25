-- How often the model prefers the correct answer, by domain and category.
SELECT experiment, domain, category, count(*) AS n, avg(prefers_correct::INT) AS share_right
FROM behaviour JOIN queries USING (experiment, query_id)
GROUP BY ALL
ORDER BY ALL
