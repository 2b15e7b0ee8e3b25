// A link names a file beside the page. It is served from the page itself, which may be sent alone.
const downloads = JSON.parse(document.getElementById("downloads").textContent);

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[download]");
  if (!link || link.download) return;
  const path = link.getAttribute("href");
  const content = downloads[path] ?? new XMLSerializer().serializeToString(link.closest("figure").querySelector("svg"));
  link.download = path.split("/").pop();
  link.href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
});
