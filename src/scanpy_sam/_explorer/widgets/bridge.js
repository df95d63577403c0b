// The explorer's browser side: draw acknowledgements, keyboard isolation and file downloads.

const waitForFrame = () => new Promise(requestAnimationFrame);

// anywidget drops every message to a model whose module took over two seconds to load. An empty message detects
// that; the comm is then connected to the handler of the base class. Returns whether messages may have been lost.
async function reconnectModel(manager, modelId) {
  const model = await manager?.get_model(modelId);
  try {
    await model?._handle_comm_msg?.({ content: { data: {} } });
    return false;
  } catch {
    model.comm?.on_msg(Object.getPrototypeOf(Object.getPrototypeOf(model))._handle_comm_msg.bind(model));
    return true;
  }
}

function downloadFile({ filename }, [content]) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([content], { type: "text/csv" }));
  link.download = filename;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function render({ model, el }) {
  let isOpen = true;
  let connection;
  const getRoot = () => el.closest(".sam-explorer");

  async function connectModels() {
    const wereLost = await Promise.all(model.get("model_ids").map((id) => reconnectModel(model.widget_manager, id)));
    if (wereLost.includes(true)) model.send({ event: "reconnected" });
  }

  async function acknowledgeDraw() {
    const sent = model.get("sent");
    while (isOpen && !getRoot()?.querySelector("canvas")) await waitForFrame();
    for (let i = 0; i < 3; i++) await waitForFrame();
    while (isOpen && getRoot()?.querySelector("canvas")?.parentNode.parentNode.api?.get("isDrawing")) await waitForFrame();
    await (connection ??= connectModels());
    el.dataset.drawn = sent;
    model.set("drawn", sent);
    model.save_changes();
  }

  // Jupyter matches shortcuts such as "d d" (delete cell) on the focused element itself, unless that has this
  // attribute. Ctrl and Meta combinations, such as saving, still reach it.
  function suppressShortcuts(event) {
    if (!getRoot()?.contains(event.target)) return;
    event.target.toggleAttribute("data-lm-suppress-shortcuts", !event.ctrlKey && !event.metaKey);
  }

  // Each view of the explorer receives the message; the one that was clicked downloads.
  let wasClicked = false;
  const recordClick = (event) => {
    if (event.target.closest?.(".sam-explorer")) wasClicked = Boolean(getRoot()?.contains(event.target));
  };

  window.addEventListener("keydown", suppressShortcuts, true);
  window.addEventListener("click", recordClick, true);
  model.on("change:sent", acknowledgeDraw);
  model.on("msg:custom", (message, buffers) => wasClicked && downloadFile(message, buffers));
  acknowledgeDraw();
  return () => {
    isOpen = false;
    window.removeEventListener("keydown", suppressShortcuts, true);
    window.removeEventListener("click", recordClick, true);
  };
}

export default { render };
