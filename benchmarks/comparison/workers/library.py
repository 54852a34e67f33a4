"""What the workers of the `python` interface share. Each is started as `WORKER.py THREADS`."""

import json
import subprocess
import sys


class Library:
    """Keeps the last model loaded. A method that generates returns how many tokens it has `generated`."""

    def __init__(self, threads):
        self.threads = threads
        self._key = None
        self._loaded = None

    def loaded(self, model, **settings):
        if self._key != (model, settings):
            self.unload()
            self._loaded = self.open(model, **settings)
            self._key = (model, settings)
        return self._loaded

    def unload(self):
        if self._loaded:
            self._loaded.close()
        self._key = self._loaded = None

    def start(self, model, prompt):
        job = json.dumps({"method": "load", "arguments": {"model": model, "prompt": prompt}})
        subprocess.run([sys.executable, *sys.argv], input=job.encode(), stdout=subprocess.DEVNULL, check=True)

    def load(self, model, prompt):
        self.chat(model, [{"role": "user", "content": prompt}])
        self.unload()
