<!-- Anyone who can open Grafana can run SQL as this user, so it can only read the adktrace database. -->
<clickhouse>
  <users>
    <grafana>
      <no_password/>
      <networks><ip>::/0</ip></networks>
      <profile>default</profile>
      <grants>
        <query>GRANT SELECT ON adktrace.*</query>
      </grants>
    </grafana>
  </users>
</clickhouse>
