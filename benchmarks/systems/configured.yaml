# The same work with no code, by the shipped `http` handler. The benchmark fills in the address.
plugins:
  http:
    shop:
      url: $url
      actions:
        shop.order.charge:
          fields: {order: string, cents: integer, currency: string, note: string}
          key: order
          timeout: 30
          settle: 1
          request:
            method: POST
            path: /charges
            json:
              order: ${data.order}
          result: {charge: /charge}
