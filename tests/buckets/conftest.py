from tests.buckets.fixtures import bucket, bucket_server  # noqa: F401
