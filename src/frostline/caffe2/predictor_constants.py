"""The names under which `predictor_exporter` stores the parts of a model."""

from types import SimpleNamespace

predictor_constants = SimpleNamespace(
    META_NET_DEF="!!META_NET_DEF",
    PREDICTOR_DBREADER="!!PREDICTOR_DBREADER",
    PARAMETERS_BLOB_TYPE="PARAMETERS_BLOB_TYPE",
    INPUTS_BLOB_TYPE="INPUTS_BLOB_TYPE",
    OUTPUTS_BLOB_TYPE="OUTPUTS_BLOB_TYPE",
    GLOBAL_INIT_NET_TYPE="GLOBAL_INIT_NET_TYPE",
    PREDICT_INIT_NET_TYPE="PREDICT_INIT_NET_TYPE",
    PREDICT_NET_TYPE="PREDICT_NET_TYPE",
)
