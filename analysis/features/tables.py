"""The three tables that an SAE fills. Each has one part for each SAE, under the SAE's name."""

import pyarrow as pa

from fcdb.store.tables import schema

FEATURES = schema("query_id:text run:text position:int sae:text feature:int").append(
    pa.field("value", pa.float32())
)
SAE_FEATURES = schema("sae:text feature:int n_active:int mean_value max_value direction:vector")
SAES = schema("""
    sae:text source:text origin:text digest:text format:text architecture:text
    site:text layer:int output_layer:int
    readout:text condition:text centred:bool centred_because:text input_scale
    n_features:int n_tokens:int fvu l0 n_dead:int mismatch:text
""")
SCHEMAS = {"features": FEATURES, "sae_features": SAE_FEATURES, "saes": SAES}
