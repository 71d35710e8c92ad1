"""A node with TLS and a file of users."""

from brokers import TIDELOG, Tidelog, run

MECHANISMS = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
RIGHTS = {
    "root": ["--admin"],
    "shop": ["--read", "shop-*", "--write", "shop-*", "--manage", "shop-*"],
    "auditor": ["--read", "shop-*"],
}


def password(user):
    return f"{user}-secret"


class SecureTidelog(Tidelog):
    def __init__(self, directory):
        self.ca, self.users = directory / "ca.pem", directory / "users"

        def issue(name, *more):
            key, cert = directory / f"{name}.key", directory / f"{name}.pem"
            new = "openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -x509 -days 365"
            run([*new.split(), "-subj", f"/CN={name}", "-keyout", key, "-out", cert, *more])
            return ["--tls-ca", self.ca, "--tls-cert", cert, "--tls-key", key]

        issue("ca", "-addext", "keyUsage=keyCertSign")
        leaf = ["-CA", self.ca, "-CAkey", directory / "ca.key"]
        leaf += ["-addext", "basicConstraints=CA:FALSE", "-addext"]
        node = issue("node", *leaf, "subjectAltName=URI:tidelog:peer,IP:127.0.0.1")
        admin = issue("admin", *leaf, "subjectAltName=URI:tidelog:admin")
        for user, rights in RIGHTS.items():
            self.set_user(user, *rights)
        super().__init__(directory, flags=["--users", self.users, *node], client_flags=admin)

    def set_user(self, user, *rights):
        run([TIDELOG, "user", "set", self.users, user, *rights], password(user) + "\n")

    def settings(self):
        return self.login("root")

    def login(self, user, mechanism="SCRAM-SHA-256"):
        """librdkafka's settings."""
        return {
            "bootstrap.servers": self.address,
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self.ca),
            "sasl.mechanism": mechanism,
            "sasl.username": user,
            "sasl.password": password(user),
        }
