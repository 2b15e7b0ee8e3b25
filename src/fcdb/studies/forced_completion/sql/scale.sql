-- Scale against architecture: each model beside a smaller one of its family, and one of its size.
-- A few models can be compared but not tested. Intervals are over queries, not over models.
WITH named AS (
    SELECT *, lower(regexp_extract(model, '[^/\\]*$')) AS name,
           regexp_extract(name, '[-_](\d+(?:[._]\d+)?)([mb])(?:$|[-_])', ['count', 'unit']) AS size
    FROM experiments
), sets AS (
    SELECT experiment, bit_xor(hash(ordinal, prompt, correct, incorrect)) AS digest
    FROM queries GROUP BY ALL
), models AS (
    -- No manifest holds a parameter count. The name usually does, and the sizes give an estimate.
    SELECT experiment, model,
           dense_rank() OVER (ORDER BY digest, template, system, prefix) AS query_set,
           regexp_replace(
               name, '[-_](\d+([._]\d+)?[mb]|small|medium|large|xl)($|[-_].*)', ''
           ) AS family,
           coalesce(
               TRY_CAST(replace(size.count, '_', '.') AS DOUBLE) * if(size.unit = 'b', 1e9, 1e6),
               (12.0::DOUBLE * n_layers * n_units + n_vocab) * n_units
           )::BIGINT AS parameters,
           if(size.count = '', 'shape', 'name') AS size_from,
           verdict = 'seen' AS knows
    FROM named JOIN sets USING (experiment) JOIN findings USING (experiment)
    WHERE finding = 'knowledge' AND estimate IS NOT NULL
), results AS (
    SELECT query_set, experiment, model, family, parameters, size_from, knows,
           CASE finding WHEN 'commitment' THEN 'sigma' WHEN 'probe' THEN 'probe_accuracy'
                        ELSE finding END AS measure,
           if(finding = 'commitment', 0.5 - estimate, estimate) AS value,
           if(finding = 'commitment', 0.5 - findings.high, findings.low) AS low,
           if(finding = 'commitment', 0.5 - findings.low, findings.high) AS high
    FROM models JOIN findings USING (experiment)
    WHERE readout = 'answer' AND finding IN ('commitment', 'probe', 'knowledge', 'rejection')
      AND estimate IS NOT NULL
), compared AS (
    -- Random weights have a sigma too, so only models that know the answers are compared.
    SELECT own.query_set, own.measure, own.experiment,
           first({'name': other.experiment, 'value': other.value}
                 ORDER BY other.parameters DESC, other.experiment)
               FILTER (other.family = own.family AND other.parameters < own.parameters) AS kin,
           first({'name': other.experiment, 'value': other.value}
                 ORDER BY abs(ln(other.parameters / own.parameters)), other.experiment)
               FILTER (other.family <> own.family
                       AND other.parameters / own.parameters BETWEEN 0.5 AND 2) AS alike,
           count(DISTINCT other.model) AS n_models, count(DISTINCT other.family) AS n_families
    FROM results AS own JOIN results AS other USING (query_set, measure)
    WHERE own.knows AND other.knows
    GROUP BY ALL
)
SELECT query_set, measure, experiment, family, parameters, size_from, knows, value, low, high,
       kin.name AS smaller, value - kin.value AS change_with_size,
       alike.name AS peer, value - alike.value AS gap_to_peer, n_models, n_families,
       CASE WHEN NOT knows THEN 'Not compared: it has not been shown to know the answers.'
            WHEN kin IS NULL AND alike IS NULL THEN 'It has no smaller relative, and no peer.'
            WHEN alike IS NULL THEN 'One step in size, within one family.'
            WHEN kin IS NULL THEN 'Two families at a like size. Their training differs too.'
            ELSE 'One step in size, and one peer whose training differs too.' END AS reading
FROM results LEFT JOIN compared USING (query_set, measure, experiment)
ORDER BY query_set, measure, family, parameters, experiment
