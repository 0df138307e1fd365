"""How each agent is set up, as docs/agents.md says, and the calls by which it edits a file."""

import json


def _save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))


class Claude:
    command, again = "claude --permission-mode acceptEdits -p", "--continue"

    def set_up(self, home, url, context):
        return {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": "unused",
            "ANTHROPIC_MODEL": "kvfs",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }

    def read(self, path):
        return "Read", {"file_path": str(path)}

    def edit(self, path, old, new):
        return "Edit", {"file_path": str(path), "old_string": old, "new_string": new}


class Codex:
    command, again = "codex exec --dangerously-bypass-approvals-and-sandbox", "resume --last"

    def set_up(self, home, url, context):
        lines = ['model = "kvfs"', 'model_provider = "kvfs"', f"model_context_window = {context}"]
        lines += ["[model_providers.kvfs]", 'name = "kvfs"', f'base_url = "{url}/v1"']
        _save(home / ".codex/config.toml", "\n".join([*lines, 'wire_api = "responses"']))
        return {}

    def read(self, path):
        return "exec_command", {"cmd": f"cat {path}"}

    def edit(self, path, old, new):
        return "exec_command", {"cmd": f"sed -i s/{old}/{new}/ {path}"}


class Opencode:
    command, again = "opencode run", "--continue"

    def set_up(self, home, url, context):
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
        provider["models"] = {"local": {"limit": {"context": context, "output": 16384}}}
        settings = {"model": "kvfs/local", "provider": {"kvfs": provider}}
        _save(home / ".config/opencode/opencode.json", settings)
        return {}

    def read(self, path):
        return "read", {"filePath": str(path)}

    def edit(self, path, old, new):
        return "edit", {"filePath": str(path), "oldString": old, "newString": new}


class Pi:
    command, again = "pi --model kvfs/local -p", "--continue"

    def set_up(self, home, url, context):
        provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "unused"}
        provider["models"] = [{"id": "local", "contextWindow": context}]
        _save(home / ".pi/agent/models.json", {"providers": {"kvfs": provider}})
        return {}

    def read(self, path):
        return "read", {"path": str(path)}

    def edit(self, path, old, new):
        return "edit", {"path": str(path), "edits": [{"oldText": old, "newText": new}]}


class Aider:
    """It has no tools. It sends the file along, and takes the edit from the reply's text."""

    command = "aider --model openai/kvfs --edit-format whole --file notes.txt --yes-always"
    command += " --no-auto-commits --no-gitignore --no-analytics --no-check-update"
    again, before_words = "--restore-chat-history", "--message"

    def set_up(self, home, url, context):
        model = {"max_input_tokens": context, "litellm_provider": "openai", "mode": "chat"}
        _save(home / ".aider.model.metadata.json", {"openai/kvfs": model})
        return {"OPENAI_API_BASE": f"{url}/v1", "OPENAI_API_KEY": "unused"}

    def read(self, path):
        return None

    def edit(self, path, old, new):
        return f"{path.name}\n```\n{path.read_text().replace(old, new)}```"


CLIENTS = {kind.__name__.lower(): kind() for kind in (Claude, Codex, Opencode, Pi, Aider)}
