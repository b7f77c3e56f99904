"""Real llama.cpp and Ollama servers with a tiny model, on free loopback ports and one thread.

`.ci/models` installs them. The model is too small to do work: they show what a server accepts.
"""

import os
import subprocess
import urllib.request
from contextlib import suppress

import psutil
from lab import ROOT, until
from services import Service, free_ports

INSTALLED = ROOT / ".models"
CONTEXT = 8192

# The model's own template has no tools, and without them neither server looks at their schemas.
# These name the tools and no more, because each token of a prompt takes about 20 ms.
JINJA = """\
{%- for message in messages -%}
<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- if loop.first and tools %}
Tools:{% for tool in tools %} {{ tool.function.name }}{% endfor %}
{%- endif %}
{%- for call in message.tool_calls or [] -%}
<tool_call>{"name": "{{ call.function.name }}", \
"arguments": {{ call.function.arguments | tojson }}}</tool_call>
{%- endfor -%}
<|im_end|>
{% endfor -%}
{%- if add_generation_prompt -%}
<|im_start|>assistant
{% endif -%}
"""
MODELFILE = f"""\
FROM {INSTALLED / "model.gguf"}
PARAMETER num_thread 1
PARAMETER num_ctx {CONTEXT}
"""
GO_TEMPLATE = """\
{{ if .Tools }}Tools:{{ range .Tools }} {{ .Function.Name }}{{ end }}
{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if .ToolCalls }}<tool_call>{{ range .ToolCalls }}\
{"name": "{{ .Function.Name }}", "arguments": {{ json .Function.Arguments }}}\
{{ end }}</tool_call>{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""


class _ModelServer(Service):
    def __init__(self, folder):
        assert (INSTALLED / "model.gguf").exists(), "Run .ci/models to install what this needs."
        super().__init__(folder)
        [self.port] = free_ports(1)

    def serve(self, program, *arguments, ready_at, **variables):
        env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | variables
        log = self.folder / "server.log"
        with log.open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            server = subprocess.Popen([program, *arguments], env=env, **streams)
        self.daemons[program] = server

        def is_ready():
            assert server.poll() is None, log.read_text()
            with suppress(OSError):
                url = f"http://127.0.0.1:{self.port}{ready_at}"
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).close()
                return True

        until(is_ready)
        return env

    def close(self):
        for server in self.daemons.values():
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(server.pid).children():  # Ollama's runner
                    child.kill()
        super().close()


class LlamaCpp(_ModelServer):
    def boot(self):
        self.serve(
            INSTALLED / "llama.cpp/bin/llama-server",
            *("--model", INSTALLED / "model.gguf", "--alias", "small", "--offline", "--no-webui"),
            *("--host", "127.0.0.1", "--port", str(self.port), "--threads", "1", "--parallel", "1"),
            *("--ctx-size", str(CONTEXT), "--temp", "0"),
            *("--jinja", "--chat-template", JINJA),
            ready_at="/health",
        )

    def settings(self, url):
        return {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_MODEL": "small"}


class Ollama(_ModelServer):
    def boot(self):
        program, modelfile = INSTALLED / "ollama/bin/ollama", self.folder / "Modelfile"
        env = self.serve(
            *(program, "serve"),
            ready_at="/",
            HOME=str(self.folder),
            OLLAMA_MODELS=str(self.folder / "models"),
            OLLAMA_HOST=f"127.0.0.1:{self.port}",
            OLLAMA_NO_CLOUD="1",
        )
        modelfile.write_text(f'{MODELFILE}TEMPLATE """{GO_TEMPLATE}"""\n')
        subprocess.run([program, "create", "small", "-f", modelfile], env=env, check=True)

    def settings(self, url):
        return {"OLLAMA_HOST": url, "OLLAMA_MODEL": "small"}
