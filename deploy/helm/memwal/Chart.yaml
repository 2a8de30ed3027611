apiVersion: v2
name: memwal
description: Streams Kafka topics and HTTP posts into Lance tables on S3
version: 0.1.0
appVersion: "0.1.0"
