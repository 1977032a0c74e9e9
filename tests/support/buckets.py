import json
import secrets

import boto3


def event_queue():
    return boto3.client("sqs").create_queue(QueueName=secrets.token_hex(4))["QueueUrl"]


class Bucket:
    def __init__(self, s3, name):
        self.s3, self.name, self.url = s3, name, f"s3://{name}"

    def report_to(self, queue):
        found = boto3.client("sqs").get_queue_attributes(QueueUrl=queue, AttributeNames=["All"])
        rule = {"QueueArn": found["Attributes"]["QueueArn"], "Events": ["s3:ObjectCreated:*"]}
        self.s3.put_bucket_notification_configuration(
            Bucket=self.name, NotificationConfiguration={"QueueConfigurations": [rule]}
        )

    def put(self, key, data):
        body = json.dumps(data) if isinstance(data, dict) else data
        self.s3.put_object(Bucket=self.name, Key=key, Body=body)

    def put_in_parts(self, key, data):
        where = {"Bucket": self.name, "Key": key}
        where["UploadId"] = self.s3.create_multipart_upload(**where)["UploadId"]
        part = {"ETag": self.s3.upload_part(**where, PartNumber=1, Body=data)["ETag"]}
        parts = {"Parts": [part | {"PartNumber": 1}]}
        self.s3.complete_multipart_upload(**where, MultipartUpload=parts)

    def get(self, key):
        return self.s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self, prefix):
        found = self.s3.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return [item["Key"].removeprefix(prefix) for item in found]

    def answers(self, prefix="out/"):
        keys = (key for key in self.keys(prefix) if key.endswith(".json"))
        return {key.removesuffix(".json"): json.loads(self.get(prefix + key)) for key in keys}
