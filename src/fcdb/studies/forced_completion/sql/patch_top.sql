-- Each sweep's ten strongest sites. Beside an estimate, `exact` is what a real patch recovers.
WITH curves AS (FROM patch_curves WHERE metric = 'logit_diff' AND subset = 'all' AND NOT reverse)
SELECT own.experiment, own.sweep, own.variant, own.readout, own.layer, own.head, own.position,
       own.recovery, own.low, own.high, checked.recovery AS exact,
       own.effect, own.effect_low, own.effect_high, checked.effect AS exact_effect, own.n
FROM curves AS own LEFT JOIN curves AS checked
  ON own.sweep LIKE 'attribution_%' AND checked.sweep = replace(own.sweep, 'attribution_', 'checked_')
 AND checked.experiment = own.experiment AND checked.n = own.n AND checked.layer = own.layer
 AND checked.head IS NOT DISTINCT FROM own.head AND checked.position IS NOT DISTINCT FROM own.position
WHERE own.sweep NOT LIKE 'checked%'
QUALIFY row_number() OVER (
    PARTITION BY own.experiment, own.sweep, own.variant, own.readout
    ORDER BY abs(own.recovery) DESC NULLS LAST, abs(own.effect) DESC, own.layer, own.head, own.position
) <= 10
ORDER BY own.experiment, own.sweep, own.variant, own.readout,
         abs(own.recovery) DESC NULLS LAST, abs(own.effect) DESC, own.layer, own.head, own.position
