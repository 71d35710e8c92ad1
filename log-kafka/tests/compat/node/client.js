// kafkajs, called as programs.py describes.
const fs = require("node:fs");
const { CompressionTypes, Kafka, Partitioners, logLevel } = require("kafkajs");

const [action, address, topic, ...rest] = process.argv.slice(2);
// Its log would go to standard output, among the records.
const logCreator = () => (entry) => console.error(entry.log);
const kafka = new Kafka({ brokers: address.split(","), logLevel: logLevel.WARN, logCreator });

async function produce(codec) {
  const lines = fs.readFileSync(0, "utf8").split("\n").slice(0, -1);
  const messages = lines.map((line) => line.split("\t")).map(([key, value]) => ({ key, value }));
  const compression = { none: CompressionTypes.None, gzip: CompressionTypes.GZIP }[codec];
  const producer = kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner });
  await producer.connect();
  await producer.send({ topic, messages, compression });
  await producer.disconnect();
}

async function consume(groupId, count) {
  const consumer = kafka.consumer({ groupId });
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await new Promise((done, fail) => {
    const eachMessage = async ({ message }) => {
      console.log(`${message.key}\t${message.value}`);
      if (--count === 0) done();
    };
    consumer.on(consumer.events.CRASH, (event) => fail(event.payload.error));
    consumer.run({ eachMessage }).catch(fail);
  });
  await consumer.disconnect();
}

({ produce, consume })[action](...rest);
