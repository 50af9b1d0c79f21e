"""Run in .venv-kserve: print the fields of an InferenceService that KServe's models do not have."""

import json
import re
import sys

import kserve.models
import kubernetes.client


def unknown_fields(value, type_name, where):
    if listed := re.fullmatch(r"[lL]ist\[(.*)\]", type_name):
        for item in value:
            yield from unknown_fields(item, listed[1], where)
    elif model := getattr(kserve.models, type_name, None) or getattr(
        kubernetes.client, type_name, None
    ):
        types = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
        for key, item in value.items():
            if key in types:
                yield from unknown_fields(item, types[key], f"{where}.{key}")
            else:
                yield f"{where}.{key}"


for line in sys.stdin:
    print(json.dumps(list(unknown_fields(json.loads(line), "V1beta1InferenceService", ""))))
