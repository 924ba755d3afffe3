"""Reading from S3. It needs the server of `scripts/servers`, and rclone on the PATH."""

import os
import shutil
import sys

import boto3
import models
from boto3.s3.transfer import TransferConfig
from harness import Bench, Work, call, command, program, sync

import weightplane as wp


def s3(bench: Bench) -> None:
    root = os.environ.get("WEIGHTPLANE_TEST_S3")
    if not root or not shutil.which("rclone"):
        print(
            "skipping s3: install rclone, and run `scripts/servers scripts/bench --only s3`", file=sys.stderr
        )
        return
    bucket, key, out = root.removeprefix("s3://"), "bench.safetensors", bench.outputs / "out.safetensors"
    url = f"{root}/{key}"
    wp.convert(models.llama(bench.folder, bench.gigabytes), url, force=True)

    def rclone(*tuning: str) -> Work:
        remote = [
            "--s3-provider=SeaweedFS",
            "--s3-env-auth",
            f"--s3-endpoint={os.environ['AWS_ENDPOINT_URL']}",
        ]
        script = 'out=$1; shift; env -u AWS_CA_BUNDLE rclone copyto -q "$@" "$out" && sync "$out"'
        return program("sh", "-c", script, "sh", out, *remote, *tuning, f":s3:{bucket}/{key}")

    def boto(config: TransferConfig) -> Work:
        def download() -> None:
            client.download_file(bucket, key, str(out), Config=config)
            sync(out)

        client = boto3.client("s3")
        return call(download)

    peers = {
        "rclone + sync": rclone(),
        "rclone, 10 streams, no MD5": rclone("--multi-thread-streams=10", "--ignore-checksum"),
        "boto3 + sync": boto(TransferConfig()),
        "boto3, 64 MiB parts, 4 MiB writes": boto(
            TransferConfig(multipart_chunksize=64 << 20, io_chunksize=4 << 20)
        ),
    }
    bench.compare("`convert` from S3 to disk", command("convert", url, "-o", out), peers)
