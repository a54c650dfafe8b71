#!/bin/sh
# Creates the namespace unless it exists, and waits until it can be used. The port opens before the server is ready.
set -u

for _ in $(seq 30); do
    temporal workflow count --namespace "$TEMPORAL_NAMESPACE" && exit 0
    temporal operator namespace create --namespace "$TEMPORAL_NAMESPACE" --retention 30d
    sleep 2
done
echo "The namespace $TEMPORAL_NAMESPACE is still not usable." >&2
exit 1
