"""Seeded requests made from a JSON schema, so that a new type of item is tried unlisted.

Most of what a schema allows, a server rejects. So the maker notes each choice that it makes, and is
told how far the request got. Choices that are often rejected or refused are then made less often.
"""

import json
import random
import re
from collections import Counter

# Each string has a word of this form, by which it can be found in a prompt.
WORD = re.compile(r"w\d+q")
_ENDINGS = ["", "", " and more", " café 日本", '\n"Quoted" <b>', " "]
_IDS = ["call00001", "call00002"]
# How often an optional field is given. These are the ones that most requests have.
_USUAL = {"tools": 0.6, "content": 0.8, "text": 0.8, "description": 0.7, "parameters": 0.8}
_USUAL |= {"type": 0.95, "name": 0.6, "tool_choice": 0.25, "tool_calls": 0.5, "input": 0.6}
_USUAL |= {"system": 0.4, "instructions": 0.4, "tool_use_id": 0.9, "id": 0.6, "call_id": 0.9}
_IN_A_REQUEST, _IN_AN_ITEM = 0.02, 0.2
_LISTS_OF_A_REQUEST = ("messages", "input", "tools")
_DEEPEST = 9
# These make a server wait or store something, or are the proxy's to judge and no part of a prompt.
_LEFT_OUT = re.compile(r"stream\w*|background|store|model|n|(max|min)_\w*tokens|mm_payload")


class Maker:
    def __init__(self, definitions, seed):
        self._definitions = definitions
        self._random = random.Random(seed)
        self._tried, self._taken = Counter(), Counter()

    def request(self, schema):
        self._choices, self._words, self._names = set(), 0, []
        return self._make(schema, "", "", 0)

    def tell(self, credit):
        """The credit is from 0, for a request that the server rejected, to 1."""
        self._tried.update(self._choices)
        self._taken.update(dict.fromkeys(self._choices, credit))

    def _favour(self, choice):
        """It is 1 for a choice that is new or harmless, and never 0."""
        usual = (self._taken[""] + 1) / (self._tried[""] + 1)
        rate = (self._taken[choice] + usual) / (self._tried[choice] + 1)
        return max(min(rate / usual, 1) ** 2, 0.01)

    def _choose(self, where, options):
        labels = [f"{where}/{index}" for index in range(len(options))]
        (index,) = self._random.choices(range(len(options)), [*map(self._favour, labels)])
        self._choices |= {"", labels[index]}
        return options[index], labels[index]

    def _make(self, schema, key, where, depth):
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            return self._make(self._definitions[name], key, name, depth)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return self._choose(where, schema["enum"])[0]
        if options := schema.get("anyOf") or schema.get("oneOf"):
            if self._random.random() < 0.85:
                options = [option for option in options if option.get("type") != "null"]
            lists = [option for option in options if option.get("type") not in ("string", "null")]
            if lists and key in _LISTS_OF_A_REQUEST and depth == 1 and self._random.random() < 0.9:
                options = lists  # a plain string is never rejected, and would soon be all there is
            option, label = self._choose(where, options)
            return self._make(option, key, label, depth)
        return self._of_its_type(schema, key, where, depth)

    def _of_its_type(self, schema, key, where, depth):
        match schema.get("type"):
            case "object" if "properties" in schema:
                return self._object(schema, where, depth)
            case "object":
                return self._free_object(key)
            case "array":
                most = 5 if key in ("messages", "input") else 2
                size = self._random.randint(1, most) if depth < _DEEPEST else 0
                item = schema.get("items", {})
                return [self._make(item, key, where, depth + 1) for _ in range(size)]
            case "integer" | "number":
                return max(schema.get("minimum", 1), 1)
            case "boolean":
                return self._choose(where, [True, False])[0]
            case "null":
                return None
        return self._string(key, where)

    def _object(self, schema, where, depth):
        fields = {}
        # Tools come early, so that a later name can be that of one.
        for key in sorted(schema["properties"], key=lambda key: key not in ("type", "tools")):
            # Which fields make sense depends on the type.
            label = f"{where}.{fields.get('type')}.{key}"
            if depth == 0 and _LEFT_OUT.fullmatch(key):
                continue
            if key not in schema.get("required", ()):
                chance = _USUAL.get(key, _IN_AN_ITEM if depth else _IN_A_REQUEST)
                if depth > 0 or key not in _LISTS_OF_A_REQUEST:
                    chance *= self._favour(label)
                if self._random.random() > chance:
                    continue
                self._choices.add(label)
            fields[key] = self._make(schema["properties"][key], key, label, depth + 1)
        return fields

    def _free_object(self, key):
        if key == "chat_template_kwargs":
            return {"enable_thinking": self._random.choice([True, False, None, "auto"])}
        if re.search("parameters|schema", key):
            described = {"type": "string", "description": self._text()}
            return {"type": "object", "properties": {"path": described}, "required": ["path"]}
        return {"path": self._text()}

    def _string(self, key, where):
        if key == "id" or key.endswith("_id"):
            return self._random.choice(_IDS)
        if key == "arguments":
            return json.dumps({"path": self._text()}, ensure_ascii=False)
        if key == "role":
            return self._random.choice(["system", "user", "assistant", "tool", "critic"])
        if key not in ("name", "tool_name", "namespace"):
            return self._text()
        if self._names and re.search("Choice|Named|Reference|ToolChange", where):
            return self._random.choice(self._names)
        self._names.append(self._word())
        return self._names[-1]

    def _text(self):
        if self._random.random() < 0.02:
            return ""
        return self._word() + self._random.choice(_ENDINGS)

    def _word(self):
        self._words += 1
        return f"w{self._words}q"
