-- The 20 queries whose displacements rotate furthest apart at the answer readout, and where.
SELECT experiment, query_id, min(geometry.displacement_cos) AS lowest_cos,
       arg_min(geometry.layer, geometry.displacement_cos) AS layer, correct_token, incorrect_token, prompt
FROM geometry JOIN queries USING (experiment, query_id)
WHERE geometry.readout = 'answer' AND geometry.layer > 0
GROUP BY experiment, query_id, correct_token, incorrect_token, prompt
QUALIFY row_number() OVER (PARTITION BY experiment ORDER BY min(geometry.displacement_cos), query_id) <= 20
ORDER BY experiment, lowest_cos
