"""A container of Azure's blob service on loopback, with ADLS Gen2's hierarchical namespace.

Storing a blob creates its folders, which outlast it and stay in listings.
"""

import re
import threading
import uuid
from email.utils import formatdate
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import buckets

URL = "az://box/db"


class Blob(NamedTuple):
    data: bytes
    headers: dict


class DataLake(buckets.Server):
    def __init__(self):
        super().__init__(_Blobs)
        self.blobs, self.folders, self.lock = {}, set(), threading.Lock()

    def environment(self):
        return {
            "AZURE_STORAGE_ENDPOINT": self.url,
            "AZURE_STORAGE_ACCOUNT_NAME": "lab",
            "AZURE_STORAGE_SAS_KEY": "sig=test",
        }


def _key(path):
    return unquote(urlsplit(path).path).removeprefix("/box/")


class _Blobs(buckets.Handler):
    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query, key = dict(parse_qsl(urlsplit(self.path).query)), _key(self.path)
        with self.server.lock:
            if query.get("comp") == "list":
                self.list(query.get("prefix", ""), "delimiter" in query)
            elif query.get("comp") == "batch":
                self.delete(body.decode())
            elif self.command == "PUT":
                self.put(key, body)
            else:
                self.get(key)

    do_GET = do_HEAD = do_PUT = do_POST = serve

    def list(self, prefix, is_shallow):
        rows = []
        for key in sorted({*self.server.blobs, *self.server.folders}):
            if not key.startswith(prefix) or (is_shallow and "/" in key[len(prefix) :]):
                continue
            blob = self.server.blobs.get(key)
            if is_shallow and not blob:
                rows.append(f"<BlobPrefix><Name>{key}/</Name></BlobPrefix>")
                continue
            properties = {
                "Last-Modified": formatdate(usegmt=True),
                "Etag": blob.headers["ETag"].strip('"') if blob else "0",
                "Content-Length": len(blob.data) if blob else 0,
                "Content-Type": "application/octet-stream",
                "ResourceType": "file" if blob else "directory",
            }
            fields = "".join(f"<{name}>{value}</{name}>" for name, value in properties.items())
            rows.append(f"<Blob><Name>{key}</Name><Properties>{fields}</Properties></Blob>")
        listing = f"<EnumerationResults><Blobs>{''.join(rows)}</Blobs></EnumerationResults>"
        self.answer(200, listing.encode())

    def get(self, key):
        if not (blob := self.server.blobs.get(key)):
            return self.answer(404)
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            return self.answer(200, blob.data, blob.headers)
        first, last = int(asked[1]), min(int(asked[2]), len(blob.data) - 1)
        extent = {"Content-Range": f"bytes {first}-{last}/{len(blob.data)}"}
        self.answer(206, blob.data[first : last + 1], blob.headers | extent)

    def put(self, key, body):
        old = self.server.blobs.get(key)
        if old and self.headers["If-None-Match"]:
            return self.answer(409)
        if self.headers["If-Match"] not in (None, old and old.headers["ETag"]):
            return self.answer(412)
        headers = {n: value for n, value in self.headers.items() if n.startswith("x-ms-meta-")}
        headers |= {"ETag": f'"{uuid.uuid4().hex}"', "Last-Modified": formatdate(usegmt=True)}
        self.server.blobs[key] = Blob(body, headers)
        self.server.folders.update(map(str, PurePosixPath(key).parents[:-1]))
        self.answer(201, headers=headers)

    def delete(self, batch):
        parts = []
        for number, path in enumerate(re.findall(r"^DELETE (\S+)", batch, re.MULTILINE)):
            status = "202 Accepted" if self.server.blobs.pop(_key(path), None) else "404 Not Found"
            head = f"--end\r\nContent-Type: application/http\r\nContent-ID: {number}\r\n\r\n"
            parts.append(f"{head}HTTP/1.1 {status}\r\nx-ms-version: 2023-11-03\r\n\r\n")
        kind = {"Content-Type": "multipart/mixed; boundary=end"}
        self.answer(202, f"{''.join(parts)}--end--\r\n".encode(), kind)
