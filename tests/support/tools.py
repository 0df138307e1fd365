"""Tools whose every value has an end, so that even a random model finishes a call."""

SHORT = {"type": "string", "maxLength": 6}
PLACE = {
    "type": "object",
    "properties": {"name": SHORT, "exact": {"type": "boolean"}},
    "required": ["name"],
    "additionalProperties": False,
}
BOUNDED = {
    "forecast": {
        "type": "object",
        "properties": {
            "place": {"$ref": "#/$defs/Place"},
            "days": {"type": "integer", "minimum": 1, "maximum": 14},
            "unit": {"enum": ["C", "1.10", "true"]},
            "zip": {"type": "string", "pattern": "^[0-9]{4}$"},
        },
        "required": ["place", "days"],
        "additionalProperties": False,
        "$defs": {"Place": PLACE},
    },
    "forecast.all": {
        "type": "object",
        "properties": {
            "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 1, "maxItems": 3},
            "note": {"anyOf": [SHORT, {"type": "null"}]},
        },
        "required": ["tags"],
        "additionalProperties": False,
    },
    "now": {"type": "object", "properties": {}, "additionalProperties": False},
}
