// An extension for pi, which otherwise learns of a provider only from the user's own models.json.
export default function (pi) {
  pi.registerProvider("fitserve", JSON.parse(process.env.AGENT_FITSERVE_PROVIDER));
}
