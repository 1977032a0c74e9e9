"""Start `lensq up`, send it some photos as jobs, and print what the model says of each."""

import argparse
import base64
from pathlib import Path
from typing import Any

import httpx2

from examples.local_service import local_service
from examples.photos import photo_paths

PROMPT = "Describe this image in one sentence."


def job_for(image: bytes, prompt: str, detail: str) -> dict[str, Any]:
    url = f"data:image/*;base64,{base64.b64encode(image).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url, "detail": detail}},
        {"type": "text", "text": prompt},
    ]
    return {"messages": [{"role": "user", "content": content}]}


def result_of(api: httpx2.Client, job: Any) -> Any:
    while job["status"] in ("queued", "running"):
        job = api.get(f"/v1/jobs/{job['id']}", headers={"Prefer": "wait=30"}).json()
    if job["status"] != "completed":
        raise SystemExit(f"a job ended as {job['status']}: {job['error']}")
    return job["result"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="*", default=photo_paths())
    parser.add_argument("--model", help="default: the same as for lensq up")
    options = parser.parse_args()
    print("The first start downloads the model and compiles kernels.", flush=True)
    with local_service(*(["--model", options.model] if options.model else [])) as api:
        bodies = (job_for(path.read_bytes(), PROMPT, "low") for path in options.images)
        jobs = [api.post("/v1/jobs", json=body).raise_for_status().json() for body in bodies]
        for path, job in zip(options.images, jobs, strict=True):
            text = result_of(api, job)["choices"][0]["message"]["content"]
            print(f"\n{path}\n  {text.strip()}", flush=True)


if __name__ == "__main__":
    main()
