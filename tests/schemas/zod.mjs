// Writes zod.json: the schemas that Zod 3 and 4 give for everyday tool arguments.
//   npm install zod@4 zod3@npm:zod@3 zod-to-json-schema && node zod.mjs > zod.json
import { z as z4 } from "zod";
import { z as z3 } from "zod3";
import { zodToJsonSchema } from "zod-to-json-schema";

function common(z) {
  const point = z.object({ x: z.number(), y: z.number() });
  const tree = z.lazy(() => z.object({ name: z.string(), children: z.array(tree).max(2) }));
  return {
    email: z.string().email(),
    url: z.string().url(),
    uuid: z.string().uuid(),
    datetime: z.string().datetime(),
    date: z.string().date(),
    time: z.string().time(),
    duration: z.string().duration(),
    base64: z.string().base64(),
    cuid2: z.string().cuid2(),
    ulid: z.string().ulid(),
    nanoid: z.string().nanoid(),
    emoji: z.string().emoji(),
    affixes: z.string().startsWith("a-").endsWith(".txt"),
    slug: z.string().regex(/^[\w-]+$/).max(12),
    password: z.string().regex(/^(?=.*[A-Z])(?=.*\d).{8,}$/),
    integer: z.number().int(),
    positive: z.number().positive().max(1),
    record: z.record(z.string(), z.number()),
    record_by_enum: z.record(z.enum(["a", "b"]), z.boolean()),
    record_by_pattern: z.record(z.string().regex(/^[a-z]+$/), z.boolean()),
    record_by_length: z.record(z.string().min(1).max(4), z.boolean()),
    record_by_uuid: z.record(z.string().uuid(), z.boolean()),
    tuple: z.tuple([z.string(), z.number()]),
    tuple_with_rest: z.tuple([z.string()]).rest(z.boolean()),
    nullish: z.string().nullish(),
    optional_items: z.array(z.string().optional()),
    never: z.never().optional(),
    union: z.union([z.string(), point]),
    tagged: z.discriminatedUnion("kind", [
      z.object({ kind: z.literal("a"), at: point }),
      z.object({ kind: z.literal("b"), at: point }),
    ]),
    intersection: z.intersection(z.object({ a: z.string() }).passthrough(), z.object({ b: z.null() }).passthrough()),
    tree,
    anything: z.any(),
  };
}

const only3 = {
  set: z3.set(z3.string()),
  set_of_enum: z3.set(z3.enum(["r", "w", "x"])),
  map: z3.map(z3.string(), z3.number()),
  ip: z3.string().ip(),
  bigint: z3.bigint(),
};
const only4 = {
  partial_record: z4.partialRecord(z4.enum(["a", "b"]), z4.number()),
  ipv4: z4.ipv4(),
  ipv6: z4.ipv6(),
  hostname: z4.hostname(),
  jwt: z4.jwt(),
  e164: z4.e164(),
  json: z4.json(),
  template: z4.templateLiteral(["v", z4.number().int()]),
};

const lines = [];
const add = (name, schema) => lines.push(`${JSON.stringify(name)}: ${JSON.stringify(schema)}`);
for (const [name, value] of Object.entries({ ...common(z3), ...only3 })) {
  add(`zod3 ${name}`, zodToJsonSchema(z3.object({ value })));
}
for (const [name, value] of Object.entries({ ...common(z4), ...only4 })) {
  add(`zod4 ${name}`, z4.toJSONSchema(z4.object({ value })));
}
console.log(`{\n${lines.join(",\n")}\n}`);
