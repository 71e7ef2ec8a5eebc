"""The official `@asyncapi/parser`, and Ajv, which it brings along, to try data on its schemas."""

import json
import subprocess

from tests.support import install

_SERVE = """
const { Parser } = require('@asyncapi/parser')
const Ajv = require('ajv')
const parser = new Parser()

async function answer({ document, schema, values }) {
  if (schema) {
    const ajv = new Ajv({ strict: false, logger: false }).addSchema(document, 'document')
    const fits = ajv.compile({ $ref: `document${schema}` })
    return values.map(value => fits(value))
  }
  const { diagnostics } = await parser.parse(JSON.stringify(document))
  return diagnostics.filter(d => d.severity < 2).map(d => `${d.path.join('/')}: ${d.message}`)
}

(async () => {
  for await (const line of require('readline').createInterface({ input: process.stdin }))
    console.log(JSON.stringify(await answer(JSON.parse(line))))
})()
"""


class Parser(subprocess.Popen):
    """One Node.js process for all tests, since loading the parser takes seconds."""

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(
            ["node", "--eval", _SERVE], cwd=install.asyncapi_parser(), text=True, **pipes
        )

    def problems(self, document):
        """The parser's errors and warnings."""
        return self._ask(document=document)

    def accepts(self, document, message, *values):
        """For each value, whether it fits the payload of the message with this name."""
        schema = f"#/components/messages/{message}/payload"
        return self._ask(document=document, schema=schema, values=values)

    def _ask(self, **question):
        print(json.dumps(question, allow_nan=False), file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())
