"""A notebook in a real JupyterLab or Notebook 7 on loopback, opened in Chromium. A benchmark uses it too."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
TIMEOUT_SECONDS = 300  # seconds; reached only on failure
_FLAGS = [
    "--enable-unsafe-swiftshader",  # WebGL without a graphics card
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@contextmanager
def start_server(directory, frontend):
    """The address and the token of a server that keeps all its files in directory."""
    token, log = secrets.token_hex(16), directory / "server.log"
    directory_variables = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    env = os.environ | {name: str(directory / name) for name in directory_variables} | {"JUPYTER_TOKEN": token}
    env.pop("MPLBACKEND", None)
    for name, values in _LAB_SETTINGS.items():
        path = directory / f"JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    command = [sys.executable, "-m", frontend, "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    app = "LabApp" if frontend == "jupyterlab" else "JupyterNotebookApp"
    command += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly", f"--{app}.expose_app_in_browser=True"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=directory, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (address := re.search(r"http://(127\.0\.0\.1:[1-9]\d*)/", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield address[1], token
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def open_notebook(directory, source, *, frontend="jupyterlab", init_script=""):
    """Run one cell that ends with an explorer, and wait until it is drawn. init_script runs before the page's own."""
    from playwright.sync_api import expect, sync_playwright

    cell = {"cell_type": "code", "id": "a", "metadata": {"jupyter": {"source_hidden": True}}, "source": source}
    cells = [cell | {"outputs": [], "execution_count": None}]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    document = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    Path(directory, "explore.ipynb").write_text(json.dumps(document))
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with start_server(Path(directory), frontend) as (host, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        try:
            opened = Notebook(browser.new_page(viewport={"width": 1180, "height": 1350}), host)
            opened.page.add_init_script(init_script or ";")
            opened.start_notebook("doc/tree" if frontend == "jupyterlab" else "notebooks", token)
            yield opened
        finally:
            browser.close()


class Notebook:
    def __init__(self, page, host):
        self.page, self.host, self.requests, self.errors = page, host, [], []
        self.explorer = page.locator(".sam-explorer")
        self.canvas = self.explorer.locator("canvas").first
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.context.on("request", lambda request: self.requests.append(request.url))
        page.on("websocket", lambda socket: self.requests.append(socket.url))
        page.on("pageerror", self._record_error)

    def _record_error(self, error):
        # anywidget reports the first on a busy machine; bridge.js recovers from it, which the tests check.
        # Notebook 7.7 raises the second in its own settings code.
        is_notebook_error = "reading 'schema'" in error.message and "/static/notebook/" in (error.stack or "")
        if "Failed to initialize model" not in error.message and not is_notebook_error:
            self.errors.append(error.stack or error.message)

    def start_notebook(self, route, token):
        self.page.goto(f"http://{self.host}/{route}/explore.ipynb?token={token}")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        # Jupyter first requests the kernel's old widgets; that must finish before new ones are created.
        self.evaluate_in_kernel("0")
        self.page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")
        failure = self.page.locator(".jp-OutputArea-output", has_text="Traceback")
        self.explorer.or_(failure).first.wait_for()
        assert not failure.count(), failure.inner_text()
        self.wait_until_drawn()

    def evaluate_in_kernel(self, expression):
        """The value of an expression in the kernel, once that has handled all earlier messages."""
        reply = self.page.evaluate(
            """async (code) => {
                const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
                const reply = await kernel.requestExecute({code: "", silent: true, user_expressions: {code}}).done;
                return reply.content.user_expressions.code;
            }""",
            f"__import__('json').dumps({expression}).encode().hex()",
        )
        assert reply["status"] == "ok", reply
        return json.loads(bytes.fromhex(reply["data"]["text/plain"].strip("'")))

    def wait_until_drawn(self):
        """Wait until the picture that the kernel has now is drawn."""
        while True:
            sent = self.evaluate_in_kernel("explorer.canvas.bridge.sent")
            self.page.wait_for_function("n => document.querySelector('[data-drawn]')?.dataset.drawn >= n", arg=sent)
            if self.evaluate_in_kernel("[explorer.canvas.bridge.sent, explorer.canvas.bridge.drawn]") == [sent, sent]:
                return

    def evaluate_in_plot(self, expression):
        """The value of some JavaScript, in which api is the WebGL plot."""
        return self.canvas.evaluate(f"canvas => (api => {expression})(canvas.parentNode.parentNode.api)")

    def open_tab(self, title):
        self.explorer.get_by_role("tab", name=title, exact=True).click()

    def press_button(self, label):
        self.explorer.get_by_role("button", name=label, exact=True).click()

    def find_control(self, label):
        return self.explorer.get_by_label(label, exact=True).locator("visible=true")

    def drag_lasso(self, corners):
        """Drag through corners, given in pixels of the plot. The caller lets go of the button."""
        self.canvas.scroll_into_view_if_needed()
        box = self.canvas.bounding_box()
        for i, (x, y) in enumerate([*corners, corners[0]]):
            # The plot takes one position in 10 ms at most, and the first one only starts the lasso.
            for _ in range(2):
                self.page.mouse.move(box["x"] + x, box["y"] + y)
                self.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
            if not i:
                self.page.mouse.down()

    def click_point(self, index):
        """Click on a cell of the plot, once the plot has registered the pointer above it."""
        self.canvas.scroll_into_view_if_needed()
        box, (x, y) = self.canvas.bounding_box(), self.evaluate_in_plot(f"api.getScreenPosition({index})")
        for _ in range(2):
            self.page.mouse.move(box["x"] + x, box["y"] + y)
            self.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        self.page.mouse.click(box["x"] + x, box["y"] + y)
